#!/bin/sh
echo ok > /app/health
python3 -m http.server --directory /app 8123 > /dev/null 2>&1 &
