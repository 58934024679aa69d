"""The errors and warnings of backend selection."""


class BackendError(RuntimeError):
    """The backend that was asked for cannot be used, or no backend can serve a call."""


class FallbackWarning(RuntimeWarning):
    """An implementation was refused or failed verification, so another took its place."""


class InstallHint(str):
    """A backend's remark that the device will be slower than it need be. It says what to install."""


def describe(error: BaseException) -> str:
    """Summarize an exception in one line. Compilers put the cause last, after an excerpt of the source."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ... ".join(lines if len(lines) < 3 else (lines[0], lines[-1]))
    return f"{type(error).__name__}: {text[:300]}"
