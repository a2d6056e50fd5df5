"""Running exported files in onnxruntime and OpenVINO. Nothing here imports torch or detectron2."""
