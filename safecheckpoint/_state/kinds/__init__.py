"""The kinds of state, one to a file. To add one, write a ``State`` and list it here.

The order of the list does not matter, with one exception: ``Modules`` and ``Buffers`` note which
modules the forward wrote to, and ``Parameters`` reads that. ``Replaced`` likewise reads what
``Modules`` and ``Containers`` have noted. The arguments are rewound after all the kinds, by
``Call``.
"""

from ..interface import State
from .ambient import Settings
from .arrays import Arrays
from .buffers import Buffers
from .containers import Containers
from .context import ContextVariables
from .gradients import Gradients
from .hooks import Hooks
from .modules import Modules
from .parameters import Parameters
from .replaced import Replaced
from .rnn import HiddenDropout
from .streams import OtherStreams, TorchStreams
from .tensors import Tensors
from .variables import Variables

KINDS: tuple[type[State], ...] = (
    Modules, Containers, Buffers, Replaced, Parameters, Tensors, Gradients, Variables, Arrays,
    Hooks, HiddenDropout, TorchStreams, OtherStreams, Settings, ContextVariables,
)  # fmt: skip
