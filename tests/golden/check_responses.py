"""Checks the responses that tests/it/golden.rs has collected against the service's own OpenAPI document."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

Json = dict[str, Any]


def schema_of(document: Json, response: Json) -> Json:
    if response["status"] >= 400:
        described = document["components"]["responses"]["Problem"]
    else:
        path = response["path"].split("?")[0]
        routes = [route for route in document["paths"] if re.fullmatch(re.sub(r"\{\w+}", ".+", route), path)]
        operation = document["paths"][max(routes, key=len)][response["method"].lower()]
        described = operation["responses"][str(response["status"])]
    schema = described["content"][response["content_type"]]["schema"]
    if response["content_type"] == "text/event-stream":
        # The body here is one event's data.
        schema = {"$ref": "#/components/schemas/StreamEvent"}
    return {**schema, "components": document["components"]}


def main() -> None:
    collected = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    document = collected["document"]
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    faults = []
    for response in collected["responses"]:
        fault = best_match(Draft202012Validator(schema_of(document, response)).iter_errors(response["body"]))
        if fault:
            faults.append(f"{response['method']} {response['path']}: {fault.json_path}: {fault.message}")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
