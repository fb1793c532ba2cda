"""These tests import ONNX Runtime themselves, which would otherwise report usage over the network."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
