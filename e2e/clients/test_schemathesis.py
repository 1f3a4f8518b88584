"""Requests that are generated from /openapi.json get no 5xx, and replies that fit it."""

import subprocess
from pathlib import Path

from servers import API_KEY, TINY_URL

# The server accepts more than its document promises, and refuses what does not suit its model, so
# whether a request is accepted is not checked.
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


def test_no_reply_is_a_server_error_or_breaks_the_document(tmp_path: Path) -> None:
    options = {
        "--checks": ",".join(CHECKS),
        "--header": f"Authorization: Bearer {API_KEY}",
        "--phases": "examples,coverage,fuzzing",
        "--max-examples": "30",
        "--seed": "1",
        "--suppress-health-check": "all",
    }
    arguments = [f"{name}={value}" for name, value in options.items()]
    run = ["schemathesis", "run", f"{TINY_URL}/openapi.json", "--no-color", *arguments]
    subprocess.run(run, cwd=tmp_path, check=True)
