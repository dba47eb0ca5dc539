#!/bin/sh
sed -i 's/total=1/total=0/; s/total \* number/total + number/' /app/sum.sh
