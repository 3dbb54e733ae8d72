"""How far the walk goes, and how much is copied. ``docs/how-it-works.md`` states these bounds."""

MAX_ITEMS = 4096  # in a container that is recorded
MAX_COMPARED_ITEMS = 2**20  # in a longer one that is searched for writes, under ``--fit``
MAX_OPENED = 512  # in a container whose items are looked into
MAX_OPENED_NAMED = 32  # MAX_OPENED for a closure or global, where more means a log or data
MAX_MEMBERS = 8  # in a list of modules that are recorded whole before they are called
MAX_VALUES = 20_000  # that one walk looks into

# How deep the walk goes. A container uses up 1 and an object 3. Inside a module or a closure there
# is less room, because that can point at a whole trainer, which is not its own.
ROOM, ROOM_INSIDE, OBJECT_COST = 13, 7, 3

COPIED_BYTES = 2**20  # A tensor up to this size is copied, unless it is a parameter.
SMALL_BYTES = 64 * 2**10  # COPIED_BYTES for a ``Role.OWNED`` tensor on an accelerator
TOTAL_COPIED_BYTES = 8 * 2**20  # of all such copies, for one walk
# A tensor up to this size is copied once its call site is known to write it.
MAX_COPY_BYTES = 64 * 2**20
MAX_SUMMED_BYTES = 16 * 2**20  # of memory without a version that gets a checksum, under ``--fit``
# Reading is slow. So after its first step, a call site that is not known to write to a long
# container or to native memory compares only this much of one.
ALWAYS_COMPARED_ITEMS, ALWAYS_SUMMED_BYTES = 2**15, 2**18
WEIGHT_SAMPLE_SIZE = 8  # words of a frozen weight on the CPU. Each one read is a cache miss.
MAX_SAMPLED = 32  # the tensors of one walk that are sampled on an accelerator
