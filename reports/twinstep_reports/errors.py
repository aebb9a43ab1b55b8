"""The ways in which a report stops. A message reads `FILE: cause; fix`."""


class ReportError(Exception):
    """The report could not be made."""

    exit_code = 4


class InputError(ReportError):
    """Bad input or usage."""

    exit_code = 2
