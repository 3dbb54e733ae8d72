"""What a seed decides about a training loop."""

import dataclasses
import random

KIB, MIB = 2**10, 2**20
WIDTH = 8
# Tensors of state grow in chunks of four float32 rows, so this is the least excess over a limit.
CHUNK_ROWS = 4
CHUNK_BYTES = CHUNK_ROWS * WIDTH * 4

# Each table maps a choice to its weight. The sizes lie on both sides of the limits in
# docs/how-it-works.md. They are written out, so that a seed keeps its program when a limit moves.
BYTES = {
    2 * CHUNK_BYTES: 100,
    64 * KIB: 40,
    64 * KIB + CHUNK_BYTES: 70,
    MIB: 25,
    MIB + CHUNK_BYTES: 45,
    64 * MIB: 0.5,
    64 * MIB + CHUNK_BYTES: 0.5,
}
ITEMS = {4: 6, 4094: 1, 4096: 1, 4097: 1}  # A list of 4,094 items can grow past the limit.
TENSORS = {2: 3, 16: 2, 17: 2, 256: 1, 257: 1}
MODULES_IN_A_BLOCK = {3: 12, 40: 1, 41: 1}
MANY_BLOCKS = 12  # This many small blocks are just under 40 modules, and two more are over.

STREAMS = ("torch stream", "python stream", "numpy stream")
GENERATORS = ("torch generator", "python generator", "numpy generator")
STORED_RESULTS = ("feature map", "feature map with graph", "distribution")
PYTHON_VALUES = ("counter", "list", "dict", "object")
KINDS = {
    "tensor": 20,
    "tensors": 3,
    "array": 2,
    **dict.fromkeys(PYTHON_VALUES, 2),
    **dict.fromkeys(STORED_RESULTS, 1.5),
    **dict.fromkeys(STREAMS, 1.5),
    **dict.fromkeys(GENERATORS, 1),
}

REGISTERED_HOMES = ("buffer", "frozen parameter", "parameter")
MODULE_HOMES = ("attribute", *REGISTERED_HOMES)
CLOSURE_HOMES = ("closure variable", "object in closure")
OTHER_HOMES = ("trainer", "argument", "object in argument", *CLOSURE_HOMES)

FLAGS = ("on the module", "on the trainer", "in a buffer", "out of reach")
ENDINGS = (
    "activation",
    "layer norm",
    "batch norm",
    "pool",
    "cross-entropy",
    "added input",
    "added parameter",
)


@dataclasses.dataclass(frozen=True)
class Spec:
    """One training loop. The defaults are the dullest choices, and are not printed."""

    # The state.
    kind: str
    home: str
    size: int = 0  # This counts the bytes of a tensor or an array, or the items of a container.
    is_in_every_block: bool = False
    is_stream_hidden: bool = False  # No code in reach names the random stream.

    # What a block does to it. To write a random stream is to draw from it.
    write: str = "never"
    overwrites: bool = False  # The new value ignores the old one, so a repeat may do no harm.
    is_sparse: bool = False  # Only a few rows or one item change.
    flag: str | None = None  # The write happens once, and then clears this flag.
    is_flag_set_each_step: bool = False
    read: str = "never"
    is_after_last_save: bool = False

    # The warm-up, in which the call site learns something that then stops being true.
    warm_up_steps: int = 0
    warm_up_lacks: str | None = None

    # The model and its regions.
    ending: str = "activation"
    called_as: str = "module"
    blocks: int = 1
    modules_in_a_block: int = 3
    batch_rows: int = CHUNK_ROWS

    # What else goes on.
    has_idle_thread: bool = False
    budget: str | None = None
    has_feature_hooks: bool = False
    forwards: int = 1
    has_optimizer_in_backward: bool = False
    loop_writes_too: bool = False  # The loop also writes the state, before each forward.
    preserve_rng_state: bool = True

    @property
    def steps(self):
        return self.warm_up_steps + 3

    @property
    def is_random(self):
        return self.kind in STREAMS + GENERATORS

    @property
    def is_left_alone(self):
        """Whether docs/guarantees.md says that a recompute may write this state again."""
        is_long_list = self.kind == "tensors" and self.size > 32
        return self.home in CLOSURE_HOMES and (
            self.write == "by rebinding" or self.kind in PYTHON_VALUES or is_long_list
        )

    def is_past_a_limit(self, device):
        """Whether docs/guarantees.md lists this write among those that can go unseen."""
        if self.is_random:
            return False
        if self.kind in ("list", "dict"):
            return self.size > 4096 and self.is_sparse
        if self.kind == "array":
            return self.size > MIB and self.is_sparse
        if ".data" not in self.write:
            return False
        if self.home == "argument" and device != "cpu":
            return True
        is_unowned = self.home == "closure variable" and device != "cpu"
        is_only_sampled = self.size > MIB or self.home == "frozen parameter" or is_unowned
        return self.home == "parameter" or (is_only_sampled and self.is_sparse)

    def __str__(self):
        fields = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        shown = [f"{field.name}={value!r}" for field, value in fields if value != field.default]
        return f"Spec({', '.join(shown)})"


class Dice(random.Random):
    def pick(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability):
        return self.random() < probability


def spec_for(seed):
    """Each stage sees the choices before it, so that it can keep the program valid and quick."""
    dice = Dice(seed)
    kind = dice.pick(KINDS)
    spec = Spec(kind, dice.pick(homes_for(kind)), dice.pick(sizes_for(kind)))
    for choose in (choose_write, choose_read, choose_model, choose_warm_up, choose_company):
        spec = dataclasses.replace(spec, **choose(dice, spec))
    return spec


def homes_for(kind):
    if kind in STREAMS:
        return {"attribute": 1}
    homes = {"attribute": 6, **dict.fromkeys(OTHER_HOMES, 1)}
    if kind == "tensor":
        return {**homes, "attribute": 2, "buffer": 4, "frozen parameter": 2, "parameter": 3}
    if kind == "counter" or kind in STORED_RESULTS:
        del homes["argument"]  # These can only be rebound, which a caller would never see.
    return homes


def sizes_for(kind):
    if kind == "tensor":
        return BYTES
    if kind == "array" or kind in STORED_RESULTS:
        return {size: weight for size, weight in BYTES.items() if size < 64 * MIB}
    return {"list": ITEMS, "dict": ITEMS, "tensors": TENSORS}.get(kind, {0: 1})


def writes_for(spec):
    if spec.is_random:
        return {"in place": 1}
    if spec.kind == "counter" or spec.kind in STORED_RESULTS:
        return {"by rebinding": 1}
    writes = {"in place": 6, "by rebinding": 0 if spec.home == "argument" else 3, "never": 1}
    if spec.kind in ("tensor", "tensors"):
        writes |= {"through .data": 6, "by setting .data": 1}
    return writes


def choose_write(dice, spec):
    has_flag = dice.chance(0.4)
    return {
        "write": dice.pick(writes_for(spec)),
        "overwrites": not spec.is_random and dice.chance(0.25),
        "is_sparse": dice.chance(0.4),
        "flag": dice.choice(FLAGS) if has_flag else None,
        "is_flag_set_each_step": has_flag and dice.chance(0.5),
        "is_stream_hidden": spec.kind in STREAMS and dice.chance(0.5),
        "is_after_last_save": dice.chance(0.4),
    }


def choose_read(dice, spec):
    reads = {"never": 3, "for a log": 1}
    # State that is left alone must not feed the result, or the weights could not be compared.
    if not spec.is_left_alone:
        reads |= {"before the write": 2, "after the write": 3}
    if spec.is_random:
        reads = {"never": 1, "after the write": 3}
    if spec.kind == "tensor" and spec.home in MODULE_HOMES and not spec.is_after_last_save:
        reads["as a weight"] = 3
    return {"read": dice.pick(reads)}


def choose_model(dice, spec):
    if spec.home in CLOSURE_HOMES:
        called_as = "closure"
    elif spec.home == "trainer":
        called_as = "trainer's method"
    else:
        called_as = dice.pick(
            {"module": 3, "closure": 2, "model's method": 1, "trainer's method": 1}
        )
    blocks = dice.pick({1: 4, 2: 6, 3: 2, MANY_BLOCKS: 0.5, MANY_BLOCKS + 2: 2})
    is_few = blocks < MANY_BLOCKS
    is_cheap = spec.size < MIB and (is_few or spec.size not in (256, 257, 4094, 4096, 4097))
    return {
        "ending": dice.pick({**dict.fromkeys(ENDINGS, 2), "batch norm": 1}),
        "called_as": called_as,
        "blocks": blocks,
        "is_in_every_block": is_cheap and dice.chance(0.5),
        "modules_in_a_block": dice.pick(MODULES_IN_A_BLOCK) if is_few else 3,
        # The check samples 64 values, which is all of a small batch and little of a large one.
        "batch_rows": dice.pick({CHUNK_ROWS: 3, 256: 1}),
    }


def choose_warm_up(dice, spec):
    if dice.chance(0.45):
        return {}
    lacks = {"the write": 4}
    if spec.kind in ("tensor", "tensors", "array") and not spec.overwrites:
        lacks["a rate above zero"] = 2
    if spec.read != "never":
        lacks["the read"] = 2
    if spec.called_as != "module":
        lacks["the extra block"] = 8 if spec.blocks >= MANY_BLOCKS else 2
    return {"warm_up_steps": dice.choice([3, 3, 4]), "warm_up_lacks": dice.pick(lacks)}


def choose_company(dice, spec):
    # A weight is saved, and plain autograd forbids a write to it before its backward.
    can_run_twice = spec.read != "as a weight"
    is_plain_tensor = spec.kind == "tensor" and spec.home != "parameter"
    return {
        "has_idle_thread": dice.chance(0.5 if spec.is_random else 0.15),
        "budget": dice.pick({None: 12, "zero": 1, "partial": 2, "ample": 1}),
        "has_feature_hooks": dice.chance(0.2),
        "forwards": 2 if can_run_twice and dice.chance(0.2) else 1,
        "has_optimizer_in_backward": dice.chance(0.2),
        "loop_writes_too": is_plain_tensor and dice.chance(0.6 if spec.write == "never" else 0.1),
        "preserve_rng_state": dice.chance(0.85),
    }
