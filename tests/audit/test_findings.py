import os

import pandas as pd
import pytest

from fedad.audit.findings import publish
from fedad.errors import ConfigError


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("edited", [None, "cuts.csv", "cuts.txt"])
def test_an_audit_replaces_its_files_unless_they_were_edited(tmp_path, recorded, edited):
    def write(text):
        publish(tmp_path, "cuts", pd.DataFrame({"cut": [text]}), lambda _: None, [text], False)

    write("old")
    if not recorded:  # as by release 0.1.0
        (tmp_path / ".fedad-cuts.json").unlink()
        for file in tmp_path.iterdir():
            os.utime(file, (0, 0))
    if edited:
        with (tmp_path / edited).open("a") as file:
            file.write("mine")
        with pytest.raises(ConfigError, match=edited):
            write("new")
    else:
        write("new")
    assert (tmp_path / "cuts.txt").read_text().startswith("old" if edited else "new")
