"""What differential privacy costs on six real hospitals, with radiographs and the table.

Five folds for each seed and epsilon, with every setting at its default. Further settings go to
all the runs. The noise is secret, so a repeat gives slightly other figures.

example:
  python scripts/private_hospitals.py DIR output_dir=runs/private
"""

import argparse

import fedad
from fedad.results.report.study import collect
from fedad.results.wording import estimate

METRICS = {"auc": "AUC", "accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("root", metavar="DIR", help="the folder of data=covid_cxr")
    parser.add_argument("--epsilons", default="1,3,null", help="null is no privacy (%(default)s)")
    parser.add_argument("--seeds", default="1,2,3", help="(%(default)s)")
    options, settings = parser.parse_known_args()
    axes = [f"privacy.epsilon={options.epsilons}", f"seed={options.seeds}", "fold=0,1,2,3,4"]
    runs = fedad.sweep("data=covid_cxr", f"data.root={options.root}", *axes, *settings)
    fedad.report(runs[0].path.parent)

    print(f"| Epsilon | {' | '.join(METRICS.values())} |\n|---{'|--:' * len(METRICS)}|")
    for study in collect(runs)[0]:
        for one in study.configurations:
            scores = one.main.stored()
            cells = (estimate(scores["test"][name], scores["intervals"][name]) for name in METRICS)
            print(f"| {one.settings['privacy.epsilon'] or 'No privacy'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
