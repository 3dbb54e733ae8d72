"""The one thing that pyproject.toml cannot say: find the packages, and add a folder from outside.

``safecheckpoint selftest`` runs the scripts of repro/, so the wheel must carry them.
"""

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(include=["safecheckpoint*"], exclude=["*.__pycache__"]),
        "safecheckpoint._repro",
    ],
    package_dir={"safecheckpoint._repro": "repro"},
)
