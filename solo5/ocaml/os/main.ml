external yield : int -> unit = "nabla_yield" [@@noalloc]

type driver = { poll : unit -> unit; flush : unit -> int }

let drivers = ref []
let add_driver driver = drivers := driver :: !drivers

let rec run promise =
  Lwt.wakeup_paused ();
  Time.wake_sleepers ();
  List.iter (fun driver -> driver.poll ()) !drivers;
  let devices_due = List.fold_left (fun soonest driver -> min soonest (driver.flush ())) max_int !drivers in
  match Lwt.state promise with
  | Return result -> result
  | Fail error -> raise error
  | Sleep ->
      let deadline = if Lwt.paused_count () > 0 then 0 else min devices_due (Time.next_deadline ()) in
      if deadline > Time.now () then yield deadline;
      run promise
