"""The kinds of state, one to a file. To add one, write a ``State`` and list it here.

Kinds are rewound independently, so for that their order does not matter. The arguments are rewound
after all of them, by ``Call``. The order matters only where a kind reads what another has noted on
the ``Forward``: ``Replaced`` and ``Tensors`` go by the entries that the first two found replaced,
and ``UnseenWrites`` takes the tensors that the kinds before it have left without a copy.
"""

from .ambient import Autocast, Settings
from .arrays import Arrays
from .containers import Containers
from .contents import NamedContents
from .context import ContextVariables
from .gradients import Gradients
from .hooks import Hooks
from .kind import State
from .modules import Modules
from .replaced import Replaced
from .rnn import HiddenDropout
from .streams import OtherStreams, TorchStreams
from .tensors import Tensors
from .unseen import UnseenWrites
from .variables import Variables

KINDS: tuple[type[State], ...] = (
    Modules, Containers, Replaced, Tensors, UnseenWrites, Gradients, Variables, Arrays,
    NamedContents, Hooks, HiddenDropout, TorchStreams, OtherStreams, Settings, ContextVariables,
)  # fmt: skip
# Those that torch's checkpoint looks after too. With ``rewind=False``, only they are asked.
TORCHS_KINDS = (Tensors, TorchStreams, Autocast)
# If the reach ``is_simple``, on the CPU, only these can find anything, and only they are asked.
USUAL_KINDS = {
    Modules, Tensors, Gradients, Hooks, TorchStreams, OtherStreams, Settings, ContextVariables,
}  # fmt: skip
