"""A methods text, written from the runs' own settings."""

from collections.abc import Iterator, Sequence

import pandas as pd

from fedad.results import bootstrap
from fedad.results.report import factors, privacy
from fedad.results.report.configuration import Configuration
from fedad.results.report.references import cite, references
from fedad.results.report.runs import FOLDS, UNSEEN_SITE
from fedad.results.report.study import Study
from fedad.results.wording import count, natural, series

Sentences = dict[str, str]  # by topic

_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}
_RECALIBRATION = (
    f"probabilities were recalibrated on the validation scans by Platt scaling{cite('platt')}"
)
_SCHEDULES = {"constant": "constant", "onecycle": "one-cycle", "cosine": "cosine"}


def paragraphs(study: Study, compared: bool) -> list[str]:
    """Data, models, training, statistics and references. A sentence that is true of only some
    configurations says which."""
    parts = [
        [_cohort(study), *_merged(study, [_split(one) for one in study.configurations])],
        _merged(study, [_inputs(one) | _model(one) for one in study.configurations]),
        _merged(
            study,
            [
                _federation(one) | _training(one) | privacy.methods(one)
                for one in study.configurations
            ],
        ),
        _statistics(study, compared),
    ]
    text = [" ".join(filter(None, part)) for part in parts]
    return [*text, references(" ".join(text))]


def _merged(study: Study, described: Sequence[Sentences]) -> Iterator[str]:
    for topic in dict.fromkeys(topic for sentences in described for topic in sentences):
        said: dict[str, list[Configuration]] = {}
        for one, sentences in zip(study.configurations, described, strict=True):
            if sentences.get(topic):
                said.setdefault(sentences[topic], []).append(one)
        for sentence, members in said.items():
            if len(members) < len(study.configurations):
                sentence = f"With {study.which(members)}, {sentence}"
            yield f"{sentence[0].upper()}{sentence[1:]}."


def _cohort(study: Study) -> str:
    data, cohort = study.facts.data, study.runs[0].run.cohort
    text = "We used a synthetic data set" if "synthetic" in study.caveats else "We used a data set"
    if data.people and len({run.facts.data.scans for run in study.runs}) == 1 and data.scans:
        text += f" of {data.scans:,} scans"
    text += f" of {data.people:,} people" if data.people else ""
    classes = list(study.facts.classes)
    if cohort is not None:
        people = cohort.drop_duplicates(["subject", "label"])["label"].tolist()
        classes = [f"{name} ({count(people.count(name), 'person', 'people')})" for name in classes]
        sites = set(cohort["site"].tolist()) - {""}
        text += f" from {len(sites)} sites" if len(sites) > 1 else ""
    return f"{text}, labelled {series(classes)}." if classes else f"{text}."


def _split(one: Configuration) -> Sentences:
    s, first = one.settings, one.runs[0].run
    if s["evaluation"] == UNSEEN_SITE:
        sites = sorted({str(run.test_site) for run in one.runs}, key=natural)
        who = f"sites {series(sites)} were each" if len(sites) > 1 else f"site {sites[0]} was"
        split = f"{who} left out of training, scaling and model choice, and used as the test set"
    elif s["evaluation"] == FOLDS:
        split = (
            f"people, not scans, were split into {s['folds']} folds, each with validation people"
        )
        ran = sorted({str(run.fold) for run in one.runs}, key=natural)
        split += f" (folds run: {', '.join(ran)})" if len(ran) != s["folds"] else ""
    else:
        split = (
            f"people, not scans, were split into training, validation and test sets{_shares(one)}"
        )
    if s.get("data.columns.role"):
        split += f", as given in the column {s['data.columns.role']}"
    elif first.config.get("roles_from"):
        split += ", as in an earlier run"
    elif one.runs[0].run.result.get("roles_by_id"):
        split += ", by a hash of each person's ID"
    elif s["evaluation"] != UNSEEN_SITE and not s.get(privacy.EPSILON):
        split += ", stratified by label"
    seeds = sorted({str(run.seed) for run in one.runs}, key=natural)
    seed = f"the seeds were {series(seeds)}" if len(seeds) > 1 else f"the seed was {seeds[0]}"
    return {"split": split, "seeds": seed}


def _shares(one: Configuration) -> str:
    """As they came out, which in a small cohort can be far from what the split aims at."""
    cohorts = [own for run in one.runs if (own := run.run.cohort) is not None]
    if not cohorts:
        return ""
    roles = pd.concat(cohort.drop_duplicates("subject")["role"] for cohort in cohorts)
    shares = [f"{100 * (roles == role).mean():.0f}" for role in ("train", "val", "test")]
    return f" ({series(shares)} %)"


def _inputs(one: Configuration) -> Sentences:
    s, found = one.settings, {}
    if s["backbone.networks"] != "[]":
        if s["preprocess.register"]:
            found["registration"] = (
                f"each scan was bias-corrected with N4{cite('n4')} and registered to MNI space"
            )
        slices, views = int(str(s["preprocess.slices"])), str(s["view"]).strip("[]").split(",")
        if s["view"] == "volume":
            found["view"] = "whole volumes were used"
        else:
            apart = f" {s['preprocess.spacing']:g} mm apart" if slices > 1 else ""
            taken = series([count(slices, f"{view} slice") for view in views])
            found["view"] = f"from any volume, we took {taken}{apart}"
        columns = one.runs[0].run.config["data"]["columns"]["image"]
        if (images := len(views) * (len(columns) if isinstance(columns, list) else 1)) > 1:
            found["images"] = (
                f"each sample had up to {images} images, which passed through the same network; "
                "their features were joined, and a missing image contributed nothing"
            )
        if s["preprocess.invert_negatives"]:
            found["negatives"] = (
                "a radiograph whose mediastinum was darker than its lungs was inverted"
            )
        scalings = {"percentile": "its 0.5th and 99.5th percentiles", "minmax": "its range"}
        window = s["preprocess.window"]
        scaling = f"the CT window {window}" if window else scalings[str(s["preprocess.intensity"])]
        found["size"] = (
            f"each image was scaled to [0, 1] by {scaling} and resized to {s['image_size']} "
            "pixels a side"
        )
        if s["preprocess.colour"]:
            found["colour"] = "images kept their colour"
        if s["augment.enabled"]:
            found["augmentation"] = (
                f"training images were mirrored with probability {s['augment.flip']:g}, rotated "
                f"by up to {s['augment.rotate']:g} degrees, shifted by up to "
                f"{s['augment.shift']:g} of a side, zoomed by up to {s['augment.zoom']:g} and "
                f"given noise of standard deviation {s['augment.noise']:g}"
            )
    if s["backbone.reads_table"]:
        features = one.runs[0].run.config["data"]["features"]
        names = series(features) if len(features) <= 20 else f"{len(features)} columns"
        found["table"] = (
            f"the inputs from the table ({names}) were imputed and scaled from training rows"
        )
    return found


def _model(one: Configuration) -> Sentences:
    s, found = one.settings, {}
    name = str(factors.shown("backbone.name", s["backbone.name"]))
    networks = one.runs[0].run.config["backbone"]["networks"]
    if networks:
        own = [f"{factors.shown('backbone.name', n)}{cite(n)}" for n in networks if n != "custom"]
        found["network"] = f"the image network was {series(own) or name}"
        weights = {"imagenet": "pretrained weights", "none": "random weights"}
        start = weights.get(str(s["backbone.weights"]), f"the weights in {s['backbone.weights']}")
        found["start"] = f"image networks started from {start}"
        backbone = one.runs[0].run.settings().backbone
        if backbone.lora:
            found["frozen"] = (
                f"only the head and adapters of rank {backbone.lora} trained{cite('lora')}"
            )
        elif backbone.frozen:
            found["frozen"] = f"layers up to and including {backbone.frozen[-1]} were frozen"
        steps = {
            f"averaged over a grid of {backbone.grid} cells a side": backbone.grid > 1,
            "averaged with those of the mirror image": backbone.mirror,
            "made the same for an image and its negative": backbone.both_polarities,
            "standardised on training data": backbone.standardize,
        }
        if (used := [step for step in steps if steps[step]]) or backbone.pool != ("stage4",):
            taken = f"taken from {series(backbone.pool)}"
            found["features"] = f"image features were {series([taken, *used])}"
    if s["backbone.reads_table"]:
        widths = [str(width) for width in one.runs[0].run.config["backbone"]["table"]["hidden"]]
        kind = (
            f"a perceptron with hidden layers of {series(widths)} units"
            if widths
            else "a linear model"
        )
        norm = " and batch normalisation" if s["backbone.table.batch_norm"] and widths else ""
        found["branch"] = f"the table was read by {kind}{norm}"
        if networks:
            joined = "joining embeddings" if s["backbone.fusion"] == "concat" else "adding outputs"
            found["fusion"] = f"the two branches were fused by {joined}"
    return found


def _federation(one: Configuration) -> Sentences:
    s = one.settings
    withheld = one.runs[0].run.config.get("withhold") or ()
    lacking = [
        f"the {name} input from {series(clients.split('|'))}"
        for name, _, clients in (entry.partition("=") for entry in withheld)
    ]
    found = {"withhold": f"we withheld {', and '.join(lacking)}" if lacking else ""}
    if s["setting"] == "centralized":
        return found | {"setting": "all training data was pooled"}
    if s["setting"] == "vertical":
        return {
            "setting": "one party held the images and another the table and the labels, and they "
            f"trained by vertical split learning{cite('vertical')}, exchanging the image branch's "
            "outputs, their gradients and the gradient norms"
        }
    ways = {
        "iid": "at random",
        "dirichlet": f"with Dirichlet label skew (alpha {s['partition.alpha']})",
        "site": "by site",
    }
    way = ways[str(s["partition.name"])]
    found = {"clients": f"people were assigned to {count(one.clients, 'client')} {way}"} | found
    if s["setting"] == "isolated":
        return found | {"setting": "each client trained and tested a model of its own"}
    if s["agg.name"] == "ridge":
        return found | {"round": "clients sent sums over their people once, in place of training"}
    who = "every client" if s["fraction"] == 1 else f"a share of {s['fraction']} of the clients"
    epochs = count(int(str(s["local_epochs"])), "local epoch")
    own = [f"{k[4:]} {s[k]}" for k in s if k.startswith("agg.") and k != "agg.name"]
    method = f"{factors.shown('agg.name', s['agg.name'])}{cite(str(s['agg.name']))}"
    weights = "equally" if s["weighting"] == "uniform" else "by their training scans"
    found |= {
        "round": f"in each round, {who} trained for {epochs}",
        "aggregator": f"models were combined by {method}{f', with {series(own)}' if own else ''}",
        "weighting": f"clients were weighted {weights}"
        + (", and each branch was averaged over those with its input" if lacking else ""),
    }
    if s["split"] != "none":
        extras = {"labels kept at the client": s["u_shaped"], "8-bit activations": s["quantize"]}
        used = series([extra for extra, applies in extras.items() if applies])
        found["cut"] = (
            f"the network was split between client and server after {s['split']}, as in SplitFed "
            f"{s['splitfed']}{cite('splitfed')}{f', with {used}' if used else ''}"
        )
    return found


def _ridge(one: Configuration) -> Sentences:
    s = one.settings
    balanced = s["oversample"] and one.runs[0].facts.classes
    penalty = "chosen by cross-validation" if s["agg.penalty"] is None else f"{s['agg.penalty']:g}"
    return {
        "optimizer": "the head was solved by ridge regression, with each person counted once"
        + (" and classes weighted equally" if balanced else "")
        + (", on differences within each site" if s.get("agg.within_site") else ""),
        "rate": f"the ridge penalty was {penalty}, and outputs were calibrated by "
        "cross-validation, over the training people",
    }


def _training(one: Configuration) -> Sentences:
    s = one.settings
    if s["agg.name"] == "ridge":
        return _ridge(one)
    optimizer = f"{_OPTIMIZERS[str(s['optimizer'])]}{cite(str(s['optimizer']))}"
    momentum = f" with momentum {s['momentum']}" if s["momentum"] else ""
    rate = f"the learning rate was {s['lr']:g}, on a {_SCHEDULES[str(s['schedule'])]} schedule"
    if s["table_lr"] and s["backbone.reads_table"]:
        rate += f", and {s['table_lr']:g} for the table branch"
    measure = f"validation {one.scorer.noun(str(s['select']))}"
    stopping = f", and stopped after {s['patience']} without improvement" if s["patience"] else ""
    clipped = f", and gradient norms were clipped at {s['clip']:g}" if s["clip"] else ""
    oversampled = s["oversample"] and one.runs[0].facts.classes
    loss = s.get("loss._target_")
    return {
        "optimizer": f"the optimizer was {optimizer}{momentum}",
        "loss": f"the loss was {loss}" if loss else "",
        "rate": rate,
        "batches": f"batches held {s['batch_size']} scans",
        "decay": f"weight decay was {s['weight_decay']:g}{clipped}",
        "oversampling": "rarer classes were oversampled in training" if oversampled else "",
        "rounds": f"training ran for at most {count(int(str(s['rounds'])), 'round')}{stopping}",
        "select": f"{measure} chose the round whose model was tested",
        "recalibration": _RECALIBRATION if s["recalibrate"] else "",
        "threshold": _threshold(one),
    }


def _threshold(one: Configuration) -> str:
    rule, target = one.settings["threshold"], one.settings["target_sensitivity"]
    if not (rule or target):
        return ""
    results = [run.run.result for run in one.runs]
    values = [o.get("threshold", 0.0) for r in results for o in r.get("loops", {}).values() or [r]]
    span = " to ".join(dict.fromkeys(f"{value:.3f}" for value in (min(values), max(values))))
    how = {"youden": f"the threshold with the best Youden's index{cite('youden')}"}.get(str(rule))
    if target:
        how = f"the highest threshold with a sensitivity of at least {target:g}"
    how = f"{how} on the validation scans" if how else "a threshold that was set in advance"
    return f"{one.runs[0].facts.classes[1]} was predicted from a probability of {span}, {how}"


def _statistics(study: Study, compared: bool) -> Iterator[str]:
    scorer, configurations = study.scorer, study.configurations
    among = f" among people of the same {study.strata_name}" if study.strata_name else ""
    if len(configurations) > 1 and study.factors != ["evaluation"]:
        yield f"Among configurations, we chose the one with the {study.criterion}."
    yield scorer.definition
    yield study.pooling.replace(" are ", " were ").strip()
    if tested := max(one.main.people for one in configurations):
        yield (
            f"Intervals are 95 % intervals from {bootstrap.resamples(tested):,} Bayesian bootstrap "
            f"resamples of people{cite('bootstrap')}, with a mid-p correction for small samples."
        )
        if any(one.inflation > 1 for one in configurations):
            yield "Where one run's test people trained another, variances were up to doubled."
        yield f"{scorer.title(scorer.tested[0])}{among} was tested against chance."
    if compared:
        yield (
            f"Differences in {series([scorer.noun(name) for name in scorer.tested])}{among} were "
            f"tested on paired resamples, with Holm's correction{cite('holm')} at the 5 % level."
        )
    software = [
        f"{name} {series(sorted(found))}"
        for name in ("fedad", "torch")
        if (found := {str(r.facts.versions[name]) for r in study.runs if name in r.facts.versions})
    ]
    if software:
        yield f"We used {series(software)}."
