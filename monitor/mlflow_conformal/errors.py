"""The two ways in which a job can fail."""


class InputError(ValueError):
    """An argument, a file or a stored artifact breaks a rule. Nothing was written."""


class JobError(RuntimeError):
    """The input was sound but the job could not be done, as when the store is unreachable."""
