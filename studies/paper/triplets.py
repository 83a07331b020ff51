"""Draw the triplets that the paper's SVM weights most and least, for any finished run."""

from pathlib import Path

import ocsvm_contrastive as oc
from studies import flags, report
from studies.paper import measures


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, ["data", "seed"])
    parser.add_argument("run", help="the run's folder, which also gets the sheet unless --out does")
    args = parser.read(argv, out=None)
    folder = Path(args.run).expanduser()
    result = oc.stored_run(folder)
    if not result or "accuracy" not in result:
        raise ValueError(f"{args.run!r} holds no finished run; give a folder with a result.json")
    config = oc.Config(**result["config"] | args.base)
    if config.data and not Path(config.data).expanduser().exists():
        raise ValueError(f"the run's images are not at {config.data!r}; give their place to --data")

    figure, listing = measures.sheet(oc.load_encoder(folder), oc.load_dataset(config), config)
    path = (args.out or folder) / "triplets.png"
    with oc.replacing(path) as file:
        figure.savefig(file, format="png")
    print(listing)
    report.say(f"drawn in {str(path)!r}")
