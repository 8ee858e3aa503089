"""What stands in a copied value for a part that could not be copied."""

from dataclasses import dataclass

from hookkit._stored import stored


@stored
@dataclass(frozen=True)
class NotCaptured:
    """Stands for an object that could not be copied, such as a key-value cache."""

    type_name: str

    def __repr__(self) -> str:
        return f"<{self.type_name}, not captured>"
