#!/bin/sh
awk '$2 == "ERROR" { count++ } END { print count }' /app/server.log > /app/count.txt
