"""Embeds text with an ONNX model. Its libraries, the extra `text`, are imported on first use."""
