"""A key as people paste it, on the server and in the client alike."""


def unquoted(text: str) -> str:
    """The text without the spaces and the pair of quotes around it.

    A shell removes such quotes, but `docker run --env-file` and Kustomize pass them on.
    """
    text = text.strip()
    for quote in "'", '"':
        if text.startswith(quote) and text.endswith(quote) and text.count(quote) == 2:
            return text[1:-1].strip()
    return text
