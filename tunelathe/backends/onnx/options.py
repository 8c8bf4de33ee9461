"""The options with which every graph is loaded."""

import onnxruntime

PROVIDERS = ["CPUExecutionProvider"]
_ONLY_ERRORS = 3


def session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the cores are needed between calls
    options.log_severity_level = _ONLY_ERRORS
    return options
