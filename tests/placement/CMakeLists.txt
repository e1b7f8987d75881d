bitmill_test(placement USES session devices)
