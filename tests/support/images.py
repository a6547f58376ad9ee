from raystereo.data.reader.images import decode_pixels, to_label


def read_pixels(path):
    return decode_pixels(path, path.read_bytes())


def read_label(path):
    return to_label(path, read_pixels(path))
