"""WebFetch: `urls` reads the address, `download` fetches it, and `pages` turns the reply into a result."""
