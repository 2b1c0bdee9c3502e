"""The reasons for which a file or a row cannot be rewritten."""


class FileFormatError(ValueError):
    """A file is not JSONL."""


class InvalidRowError(ValueError):
    """A row cannot be rewritten. The message never quotes the row."""


class ShareGPTError(InvalidRowError):
    def __init__(self) -> None:
        super().__init__(
            "the conversation is in ShareGPT format ('from' and 'value'); expected "
            "messages with 'role' and 'content'"
        )


class BlankTurnError(InvalidRowError):
    def __init__(self) -> None:
        super().__init__(
            "`alternate` needs a blank assistant turn in this training row, and it "
            "would be trained on; set 'weight' on the row's assistant turns so that "
            "it can be masked"
        )
