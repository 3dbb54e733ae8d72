"""Another file's ways to collect the blocks' auxiliary losses, as mixtures of experts have them."""

import functools

LOSSES = []
_by_name = {}
count = 0


def save(loss):
    _tracker().setdefault("balance", []).append(loss)


def take():
    return _tracker().pop("balance")


def _tracker():
    return _by_name


@functools.lru_cache(maxsize=1)
def manager():
    return Singleton()


class Singleton:
    _instance = None

    def __init__(self):
        self.losses = []

    @classmethod
    def get(cls):
        if cls._instance is None:
            cls._instance = cls()
        return cls._instance
