(** Runs Lwt's threads until the promise is resolved. While none can run, the guest sleeps in [solo5_yield]. *)
val run : 'a Lwt.t -> 'a

(** A device's part in each turn of the loop. *)
type driver = {
  poll : unit -> unit;  (** Takes in what has arrived, and wakes the threads that waited for it. *)
  flush : unit -> int;  (** Sends what the threads left, and says when to poll again at the latest, or [max_int]. *)
}

val add_driver : driver -> unit
