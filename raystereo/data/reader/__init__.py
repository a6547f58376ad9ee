"""Decoding of the files of one scene into views and labels, shared by all dataset layouts."""
