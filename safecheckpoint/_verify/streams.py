"""The random streams that a program has without making a generator, and a stream's sketch."""

from __future__ import annotations

import functools
import hashlib
import pickle

from torch import Tensor

from .._state.streams import CPU_STREAM, GLOBAL_STREAMS, Stream
from .._torch.devices import accelerator_module, accelerator_type
from .records import Sketch


def global_streams() -> dict[str, Stream]:
    """The global random streams, by the names that a verdict uses for them."""
    streams = {"torch": CPU_STREAM, **{stream.name: stream for stream in GLOBAL_STREAMS}}
    device = accelerator_module()
    # Reading the state of a device that the program has not used would start that device up.
    if device is not None and getattr(device, "is_initialized", device.is_available)():
        for index in range(device.device_count()):
            name = f"torch on {accelerator_type()}:{index}"
            read = functools.partial(device.get_rng_state, index)
            write = functools.partial(device.set_rng_state, device=index)
            streams[name] = Stream(name, name, read, write)
    return streams


def sketch_of_stream(stream: Stream) -> Sketch:
    state = stream.read()
    data = pickle.dumps(state.tolist() if isinstance(state, Tensor) else state)
    return Sketch(hashlib.sha256(data).hexdigest()[:16])
