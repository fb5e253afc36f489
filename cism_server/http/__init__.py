"""What every route needs of HTTP: bodies, streams, error replies, guards and the API's description."""
