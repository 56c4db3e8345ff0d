"""The rule that what was released keeps working, as a comparison of two descriptions.

A description maps each thing (a function, class, command or message) to its parts (parameters,
members, flags or fields), and each part to its traits:

    {"envwire.make": {"(itself)": "function", "env": "position 0; by name; default None"}}

Things, parts and traits are promises, so they may come but not go. The trait "required" is a
demand on the user, so it may go but not come.
"""

ITSELF = "(itself)"
REQUIRED = "required"
_SEPARATOR = "; "


def traits(*listed):
    """Join the traits that are not empty or false."""
    return _SEPARATOR.join(filter(None, listed))


def breaks(released, today):
    """Return a sentence for each way in which `today` fails a user of `released`."""
    found = []
    for thing, parts in released.items():
        if thing not in today:
            found.append(f"{thing} is gone.")
            continue
        for part in parts | today[thing]:
            label = thing if part == ITSELF else f"{thing}: {part}"
            if problem := _problem(parts.get(part), today[thing].get(part)):
                found.append(f"{label} {problem}.")
    return found


def _problem(was, now):
    if now is None:
        return "is gone"
    has = set(now.split(_SEPARATOR))
    if was is None:
        return "is new and required" if REQUIRED in has else None
    had = set(was.split(_SEPARATOR))
    if had - has - {REQUIRED} or REQUIRED in has - had:
        return f"was [{was}] and is now [{now}]"
    return None
