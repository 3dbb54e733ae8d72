"""The kinds of state, one to a file. To add one, write a ``State`` and list it here.

Kinds are rewound independently, so for that their order does not matter. The arguments are rewound
after all of them, by ``Call``. The order matters only when they are sealed, because some read what
others have noted on the ``Forward``: ``Buffers`` adds to the trees that were used, ``Replaced``
and ``Tensors`` go by the entries that ``Modules`` and ``Containers`` found replaced, and
``UnseenWrites`` takes the tensors that the two kinds before it have left without a copy.
"""

from ..interface import State
from .ambient import Settings
from .arrays import Arrays
from .buffers import Buffers
from .containers import Containers
from .contents import NamedContents
from .context import ContextVariables
from .gradients import Gradients
from .hooks import Hooks
from .modules import Modules
from .parameters import Parameters
from .replaced import Replaced
from .rnn import HiddenDropout
from .streams import OtherStreams, TorchStreams
from .tensors import Tensors
from .unseen import UnseenWrites
from .variables import Variables

KINDS: tuple[type[State], ...] = (
    Buffers, Modules, Containers, Replaced, Parameters, Tensors, UnseenWrites, Gradients, Variables,
    NamedContents, Arrays, Hooks, HiddenDropout, TorchStreams, OtherStreams, Settings,
    ContextVariables,
)  # fmt: skip
