from common.run.outputs import check_upload, upload  # noqa: F401  # SHIM: the whole file
