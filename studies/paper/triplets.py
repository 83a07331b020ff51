"""Draw the triplets that the paper's SVM weights most and least, for any finished run."""

import json
from pathlib import Path

import ocsvm_contrastive as oc
from studies import flags, report
from studies.paper import measures


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, ["data", "seed"])
    parser.add_argument("run", help="the run's folder, which also gets the sheet unless --out does")
    args = parser.read(argv, "")
    folder = Path(args.run).expanduser()
    if not (folder / "result.json").is_file():
        raise ValueError(f"{args.run!r} holds no finished run; give a folder with a result.json")
    encoder, result = oc.load_encoder(folder), json.loads((folder / "result.json").read_bytes())
    config = oc.Config(**result["config"] | args.base)
    if config.data and not Path(config.data).expanduser().exists():
        raise ValueError(f"the run's images are not at {config.data!r}; give their place to --data")
    data = oc.load_dataset(config)
    figure, listing = measures.sheet(encoder, data, config)
    path = (folder if args.out == Path() else args.out) / "triplets.png"
    with oc.replacing(path) as file:
        figure.savefig(file, format="png")
    print(listing)
    report.say(f"drawn in {str(path)!r}")
