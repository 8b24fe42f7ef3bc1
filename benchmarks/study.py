"""Run the study on every CSV file of a folder, whose last column must be the class.

It resumes from its output, and `study_report.py` turns that into tables and pictures.
"""

from pathlib import Path

from common import parser
from study_data import NOISE_SCALES, run, set_names
from study_methods import jobs


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--output", type=Path, required=True, help="the CSV to add results to")
    arguments.add_argument("--jobs", nargs="+", choices=jobs(), default=jobs())
    arguments.add_argument("--workers", type=int, default=2)
    args = arguments.parse_args()
    tasks = [
        (name, variant, {key: job for key, job in jobs().items() if key in args.jobs})
        for name in set_names(args.data)
        for variant in NOISE_SCALES
    ]
    run(tasks, args.data, args.output, args.workers)


if __name__ == "__main__":
    main()
