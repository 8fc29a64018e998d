"""What each release promised: programs written for it still run, and data that it made still opens.

A folder is named after a released commit and never changes. These files are made first, with that release's code:

    grammars.jsonl    Snapshots, each with some texts and a hash of the masks that it gave along those.
    half.*            The output of the `batch` command in `test_served.py`, cut off after its first row.
    programs/         Programs that use the release. They print nothing that depends on a model's weights.
    exchanges.jsonl   Requests to every route. Start from the last release's.

`record.py` then adds the replies to `exchanges.jsonl`, what the programs print, a dump of a registry in each database,
a decoder's data folder, and the `.json` files. `promises.py` says which differences from a record break no promise.
"""
