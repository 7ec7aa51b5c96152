"""The error raised for mistakes that a user can put right."""


class UserError(ValueError):
    """Bad settings, data or files. The message names the cause and the remedy.

    The command line prints the message without a traceback.
    """
