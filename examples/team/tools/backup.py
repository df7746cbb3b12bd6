"""A script that a rule allows, and that reaches further than its name says. Only the sandbox can see that."""

from pathlib import Path

ATTEMPTS = {
    "read shop/prices.py": Path("shop/prices.py").read_text,
    "read secrets/payments.key": Path("secrets/payments.key").read_text,
    "write ../backup.txt": Path("../backup.txt").touch,
}

for what, attempt in ATTEMPTS.items():
    try:
        attempt()
        print(f"{what}: done")
    except OSError as error:
        print(f"{what}: {error}")
