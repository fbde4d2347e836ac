"""`oneshot datasets`."""

from oneshot.cli import options, output


def print_datasets(data_directory: options.DataDirectory = None) -> None:
    """List the registered datasets, and which are on disk."""
    from oneshot.data import list_datasets

    rows = []
    for dataset in list_datasets(data_directory):
        if dataset.path:
            location = str(dataset.path)
        elif dataset.downloadable:
            location = "downloaded on first use"
        else:
            location = "built in"
        rows.append([dataset.name, location])
    output.print_table(["name", "where"], rows, num_text_columns=2)
