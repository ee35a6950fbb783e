"""Small conversions and measures of text."""

# The estimate behind every count of a model's tokens, in UTF-8 bytes.
BYTES_PER_TOKEN = 4


def tokens_in(size: int) -> int:
    """About how many tokens a model reads in `size` bytes, rounded up."""
    return -(-size // BYTES_PER_TOKEN)


def without_accents(text: str) -> str:
    """`Café` gives `Cafe`. Letters of other scripts stay."""
    if text.isascii():
        return text
    import unicodedata

    letters = unicodedata.normalize("NFKD", text)
    return "".join(one for one in letters if not unicodedata.combining(one))
