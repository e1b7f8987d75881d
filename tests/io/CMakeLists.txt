bitmill_test(io USES io)
