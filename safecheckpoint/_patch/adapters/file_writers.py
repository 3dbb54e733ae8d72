"""The calls with which other libraries write a model's weights from native code.

Python's audit hooks do not see those, so ``verify`` has them announce the file that they write.
"""

from __future__ import annotations

# A module, and its function whose second argument is the path.
NATIVE_WRITERS = (("safetensors.torch", "serialize_file"), ("safetensors.numpy", "serialize_file"))
