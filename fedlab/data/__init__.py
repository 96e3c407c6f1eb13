"""Tables, the schema that clients agree on, and who holds which rows."""

NAMES = {
    "data": {
        "file": ".files:File",
        "text": ".text.files:TextFile",
    },
    "partitioner": {
        "iid": ".partition:IID",
        "dirichlet": ".partition:Dirichlet",
        "classes": ".partition:Classes",
        "quantity": ".partition:Quantity",
        "column": ".partition:ByColumn",
        "shared": ".partition:Shared",
    },
}
