#!/bin/sh
python3 - > /logs/verifier/reward.txt <<'END'
import time
from http.client import HTTPConnection

for _ in range(30):  # The server may still be starting.
    try:
        connection = HTTPConnection("127.0.0.1", 8123, timeout=5)
        connection.request("GET", "/health")
        print(int(connection.getresponse().read().strip() == b"ok"))
        break
    except OSError:
        time.sleep(0.1)
else:
    print(0)
END
