bitmill_test(convert USES convert)
