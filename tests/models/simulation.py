"""Callers and a server on a virtual clock, for the adaptive limit alone."""

import heapq
import itertools
import random
from collections import deque

from actors.models.adaptive import AdaptiveLimit


def steady(rng):
    return 1.0


def varied(rng):
    return rng.uniform(0.5, 1.5)


def heavy_tailed(rng):
    return min(rng.lognormvariate(-1.1, 1.5), 60)


class Simulation:
    """Replies take about 1 s. Past `capacity(now)` the server refuses, or with `queues` makes them wait."""

    def __init__(self, callers, capacity, *, lasts=varied, noise=0, queues=False, timeout=600, adapts=True):
        self.__dict__.update(capacity=capacity, lasts=lasts, noise=noise, queues=queues, adapts=adapts)
        self.adaptive, self.rng = AdaptiveLimit(timeout), random.Random(0)
        self.waiting, self.in_flight, self.serving, self.queue = callers, 0, 0, deque()
        self.now, self.events, self.order = 0.0, [], itertools.count()
        self.latencies, self.refused, self.work = [], 0, 0.0

    def run(self, seconds):
        while self.now < seconds:
            while self.waiting and (self.in_flight + 1 <= self.adaptive.limit or not self.adapts):
                self.waiting, self.in_flight = self.waiting - 1, self.in_flight + 1
                self.after(self.rng.uniform(0.004, 0.006), self.arrive, self.now)
            then, _, action, arguments = heapq.heappop(self.events)
            self.work += min(self.serving, self.capacity(self.now)) * (then - self.now)
            self.now = then
            action(*arguments)
        return self

    @property
    def refused_share(self):
        return self.refused / (self.refused + len(self.latencies))

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), action, arguments))

    def arrive(self, sent):
        is_full = self.serving >= self.capacity(self.now)
        if self.rng.random() < self.noise or (is_full and not self.queues):
            self.after(0.005, self.hear_refusal)
        elif is_full:
            self.queue.append(sent)
        else:
            self.serving += 1
            self.after(self.lasts(self.rng), self.finish, sent)

    def finish(self, sent):
        self.serving -= 1
        self.after(0.005, self.hear_reply, sent)
        if self.queue:
            self.arrive(self.queue.popleft())

    def hear_reply(self, sent):
        self.latencies.append(self.now - sent)
        self.adaptive.answered(self.in_flight, self.now - sent)
        self.in_flight, self.waiting = self.in_flight - 1, self.waiting + 1

    def hear_refusal(self):
        self.refused += 1
        self.adaptive.refused(self.in_flight)
        self.in_flight -= 1
        self.after(self.rng.uniform(0.375, 0.5), self.retry)

    def retry(self):
        self.waiting += 1
