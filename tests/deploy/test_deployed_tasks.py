"""Regression and survival across sites give the simulation's model and scores."""

import numpy as np
import pandas as pd
import pytest

from fedad.results.report import report
from fedad.results.summary import describe

TASKS = {
    "regression": ["task=regression", "data.columns.label=score"],
    "survival": ["task=survival", "data.columns.label=event", "data.columns.time=years"],
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("method", ["agg=fedavg", "agg=ridge", "privacy.epsilon=4"])
def test_a_deployment_equals_its_simulation(consortium, hospitals, tmp_path, task, method):
    random, pooled = np.random.default_rng(0), []
    for site in consortium.sites:
        rows = hospitals.rows(site)
        rows = rows.assign(
            score=(rows["age"] / 3 + random.normal(size=len(rows))).round(2),
            event=(rows["label"] != "CN").astype(int),
            years=random.integers(0, 8, len(rows)),
        )
        rows.to_csv(tmp_path / f"{site}.csv", index=False)
        pooled.append(rows.assign(site=site))
        consortium.own[site] = [*TASKS[task], "data.columns.image=null"]
    pd.concat(pooled).to_csv(tmp_path / "pooled.csv", index=False)
    consortium.hospitals = type("Tables", (), {"table": lambda site: tmp_path / f"{site}.csv"})

    settings = ["backbone.networks=[]", "split=none", method]
    deployed = consortium.run(f"task={task}", *settings)
    if "privacy" in method:  # its noise is secret, so no simulation equals it
        assert deployed.result["test"]["mae" if task == "regression" else "c_index"] >= 0
        assert "epsilon 4" in describe(deployed)
        if task == "regression":
            assert "1 run" in report(deployed.path, tmp_path / "report").summary
        return
    own = [*TASKS[task], "data.columns.image=null"]
    simulated = hospitals.simulate(
        tmp_path / "runs", *settings, *own, table=tmp_path / "pooled.csv"
    )
    for key in ("test", "validation"):
        found = deployed.result[key]
        assert found == pytest.approx({name: simulated.result[key][name] for name in found}, 1e-5)
    assert deployed.result.get("horizon") == simulated.result.get("horizon")
    assert "Among people of the same site" in describe(deployed)
    if (task, method) == ("survival", "agg=ridge"):
        assert "1 run" in report(deployed.path, tmp_path / "report").summary
