#!/bin/sh
cut -d ' ' -f 2 /app/service.log | grep -cx ERROR > /app/errors.txt
