"""What a vendor's extension of torch says about itself, read without importing it."""

from importlib import metadata

import torch


def installed(package: str) -> str | None:
    """The version of a package, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def mismatch(package: str) -> str | None:
    """Says so if an extension was built for another torch. Its first two version numbers must equal torch's."""
    version = installed(package)
    if version is None or version.split(".")[:2] == torch.__version__.split(".")[:2]:
        return None
    return f"{package} {version} is built for another torch than {torch.__version__}"
