"""The people whom a file's or a scan's name gives away."""

import re

_ADNI = re.compile(r"(?<!\d)(\d{3})_?S_?(\d{4,5})(?!\d)", re.IGNORECASE)
_OASIS = re.compile(r"OAS([12])_?(\d{4})(?!\d)|OAS[34]\d{4}(?!\d)", re.IGNORECASE)
_BIDS = re.compile(r"(?<![a-z])sub-[a-z\d]+", re.IGNORECASE)


def study_id(name: str) -> tuple[str, str]:
    """The ADNI or OASIS subject in `name`, as that study spells it, and the site if it tells."""
    if found := _ADNI.search(name):
        return f"{found[1]}_S_{found[2]}", found[1]
    if found := _OASIS.search(name):
        return f"OAS{found[1]}_{found[2]}" if found[1] else found[0].upper(), ""
    return "", ""


def bids_id(name: str) -> str:
    return found[0] if (found := _BIDS.search(name)) else ""
