"""What selection raises and warns."""


class BackendError(RuntimeError):
    """The backend that was asked for cannot be used."""


class FallbackWarning(RuntimeWarning):
    """An implementation was refused or failed verification, and another took its place."""


class InstallHint(str):
    """A backend's reason or note which says that the device is slower than it need be, and what to install."""


def describe(error: BaseException) -> str:
    """One line for an exception. Compilers put the cause last, after an excerpt of the source."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ... ".join(lines if len(lines) < 3 else (lines[0], lines[-1]))
    return f"{type(error).__name__}: {text[:300]}"
