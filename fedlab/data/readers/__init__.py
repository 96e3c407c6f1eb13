"""A reader for each file format."""

NAMES = {
    "reader": {
        "csv": ".delimited:read_csv",
        "xlsx": ".sheets:read_xlsx",
        "parquet": ".frames:read_parquet",
        "jsonl": ".json_lines:read_jsonl",
        "libsvm": ".libsvm:read_libsvm",
        "images": ".images:read_images",
        "arff": ".arff:read_arff",
        "npz": ".arrays:read_npz",
        "idx": ".arrays:read_idx",
    },
}
