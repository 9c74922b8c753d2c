"""What a placeholder looks like."""

import re

PLACEHOLDER = re.compile(r"\[REDACTED:[a-z-]+:[0-9a-f]{12}\]")
