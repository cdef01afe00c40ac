from rank0util.atoms import dataset_stats
from rank0util.atoms.exports import export

CUTOFF = 3.5


def exported(data, trainer, path, **options):
    """The export of the files `data`, which is also saved at `path`."""
    result = export(dataset_stats(data, CUTOFF, **options), trainer, str(path))
    path.write_text(result.text)
    return result
