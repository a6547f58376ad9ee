"""Using a trained model: evaluation, prediction and ONNX export."""
